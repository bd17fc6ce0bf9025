"""Holds the communication between processes: messages over ZeroMQ, and collectives over MPI or NCCL."""
