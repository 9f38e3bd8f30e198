"""Operations on pixel arrays, with NumPy and OpenCV only."""
