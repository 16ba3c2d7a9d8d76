"""The fork server and the cleanup process: their shared server loop, protocol and clients."""
