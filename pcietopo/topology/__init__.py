"""From facts to structure: port roles, cards, links, paths and the graph."""
