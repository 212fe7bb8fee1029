"""From matching pairs to people: subjects, clusters, marks and the review page."""
