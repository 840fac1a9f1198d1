"""What must hold of a whole module at each stage."""
