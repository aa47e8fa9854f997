"""Tells layers by what they compute, since no list of patterns holds all the ways to spell one."""
