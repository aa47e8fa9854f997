"""The parts of a stored model beside its nodes: signatures, state, and the objects that Python loads."""
