"""Jobs without a scheduler: the command that the user has typed is their first process."""
