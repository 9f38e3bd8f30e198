"""Second stages, which update the first stage's detections from RoI crops."""
