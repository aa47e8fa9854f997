"""The laws of tensor algebra, and the greedy rules that use one direction of a law where that pays."""
