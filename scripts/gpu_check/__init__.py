"""Checks and times a prebuilt fluxcore on a GPU. Only `flux_torch` and `peer` need more than Python itself."""
