"""A dataset's stored metadata: receipts, versions, leases and the published index."""
