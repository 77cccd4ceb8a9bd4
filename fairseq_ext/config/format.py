"""The version of the flags and weights that a checkpoint holds."""

from fairseq_ext.utils.errors import UserError

FORMAT = 1


def check_format(version: int, name: object) -> None:
    if version > FORMAT:
        raise UserError(
            f"{name} has format {version}, and this release reads up to {FORMAT}; upgrade fairseq-ext"
        )
