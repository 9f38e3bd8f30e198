"""Drone photos: georeferencing from the camera pose, registration of neighbours, and each vehicle once."""
