"""Konen's study of rotation representations: its runs, training, measurements and report."""
