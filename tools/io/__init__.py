"""Reading and writing of files and scanner streams: images, labels, poses, plans, recordings and tables."""
