def pytest_configure(config):
    config.addinivalue_line("markers", "compose: runs on a Docker engine; run by `make compose-check`")
