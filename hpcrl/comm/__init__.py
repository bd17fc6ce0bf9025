"""Messages over ZeroMQ, and collectives over MPI."""
