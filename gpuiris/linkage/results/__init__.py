"""The folders of results: writing them, reading them, and erasing people from them."""
