"""When and where runs happen: the server, workers, devices, dispatch and recovery from crashes."""
