"""Rewrites of a traced graph, which bring it down to what the importer takes."""
