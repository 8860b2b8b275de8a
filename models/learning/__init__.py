"""The parts with which a drafter learns from the traffic that it serves."""
