"""Games of several players behind one interface, and adapters for particular games."""
