"""What passes are made of, and what finds and runs them."""
