"""Many equal forms of a graph at once: the e-graph, its saturation by rules, and why two terms are equal."""
