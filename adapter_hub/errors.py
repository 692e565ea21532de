"""Errors with stable codes. Each message names the cause and the cure."""

from typing import Self


class HubError(Exception):
    status = 500
    code = "internal_error"
    headers: dict[str, str] | None = None  # of the reply that carries it

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message, param)
        self.message = message
        self.param = param

    def __str__(self) -> str:
        return self.message

    def copy(self) -> Self:
        """One with no traceback, whose frames would keep tensors and adapters alive for as long as it is held."""
        return type(self)(*self.args)


class StartupError(HubError):
    code = "startup_failed"


class BadRequest(HubError):
    status = 400
    code = "invalid_request"


class Unsupported(BadRequest):
    code = "unsupported_parameter"


class ContextExceeded(BadRequest):
    code = "context_length_exceeded"


class LimitExceeded(BadRequest):
    code = "limit_exceeded"


class GrammarFailed(BadRequest):
    code = "grammar_failed"


class BadDataset(BadRequest):
    code = "invalid_dataset"


class Unauthorized(HubError):
    status = 401
    code = "invalid_api_key"


class Forbidden(HubError):
    status = 403
    code = "forbidden"


class NotFound(HubError):
    status = 404
    code = "not_found"


class ModelNotFound(NotFound):
    code = "model_not_found"


class Conflict(HubError):
    status = 409
    code = "conflict"


class Stale(Conflict):
    code = "stale"


class AdapterDamaged(Conflict):
    code = "adapter_damaged"


class TooLarge(HubError):
    status = 413
    code = "too_large"


class AdapterRefused(HubError):
    status = 422
    code = "adapter_refused"


class AdapterMismatch(AdapterRefused):
    code = "adapter_mismatch"


class BaseMismatch(AdapterRefused):
    code = "base_mismatch"


class PrecisionUnavailable(AdapterRefused):
    code = "precision_unavailable"


class QueueFull(HubError):
    status = 429
    code = "queue_full"


class RateLimited(HubError):
    status = 429
    code = "rate_limit_exceeded"


class ClientLeft(HubError):
    status = 499
    code = "client_left"


class NonFiniteLogits(HubError):
    code = "non_finite_logits"


class Unavailable(HubError):
    status = 503
    code = "unavailable"


class CatalogDamaged(Unavailable):
    code = "catalog_damaged"


class OutOfMemory(Unavailable):
    code = "out_of_memory"


class DeviceLost(Unavailable):
    """No later step can work, so the engine stops and /health fails."""

    code = "device_lost"


class DiskFull(HubError):
    status = 507
    code = "disk_full"


class ReadOnly(HubError):
    status = 507
    code = "read_only"
