"""Video to vehicle tracks: camera motion, association, smoothing, counts and their outputs."""
