"""Reading of CT projections, with their angles, flat fields and geometry."""
