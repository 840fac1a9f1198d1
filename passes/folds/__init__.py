"""The passes that divide each op among the cores and the trips of time loops."""
