"""What attention means, the contract that backends fulfil, and the choice among them."""
