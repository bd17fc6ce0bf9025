"""The first process of a job on any platform: some slots, and a queue of runs that take turns in them."""
