"""Files on a disk or in HDFS: paths, atomic commits and locks."""
