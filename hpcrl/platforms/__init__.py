"""Starting, finding and stopping runs and their processes. Nothing here imports torch or starts MPI."""
