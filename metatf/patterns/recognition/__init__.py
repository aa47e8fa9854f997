"""Recognizes layers by what they compute, since no list of patterns holds all the ways to write one."""
