class GeError(RuntimeError):
    def __init__(self, message, error_message=None, api_name=None, context=None):
        super().__init__(message)
        self.error_message, self.api_name, self.context = error_message, api_name, context or {}
