"""`create` and `delete`: the only code that changes a cloud resource. The service never imports it."""
