"""Methods that restore patches through one dictionary, or a pair of them."""
