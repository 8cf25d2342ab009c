"""The pass, the nodes that it inserts, and its description of a site."""
