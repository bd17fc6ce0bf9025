"""The roles of a run. They know no scheduler, league or dataset; `hpcrl.roles` hands those to them."""
