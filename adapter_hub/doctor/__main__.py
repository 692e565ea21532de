"""Needs neither Litestar nor Unsloth."""

import typer

from adapter_hub.doctor.command import doctor

typer.run(doctor)
