"""`ktir serve` is vLLM's OpenAI server on the simulated card, by default for this machine alone."""

from argparse import Namespace
from collections.abc import Mapping, Sequence

from ktir.errors import Error
from ktir.integrations.vllm.install import prepare_vllm


def parse(arguments: Sequence[str], options: Mapping[str, object]) -> Namespace:
    """Reads vLLM's flags, and puts ktir's options where the worker looks for them."""
    prepare_vllm()
    from vllm.entrypoints.common.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser(prog="ktir", usage="ktir serve MODEL [flags]")
    serve = make_arg_parser(parser.add_subparsers().add_parser("serve", usage=parser.usage))
    serve.set_defaults(host="127.0.0.1", model=None)
    flags: Namespace = parser.parse_args(["serve", *arguments])
    if not (flags.model_tag or flags.model):
        raise Error("name the model to serve, as a Hugging Face name or a folder")
    flags.additional_config = {"ktir": {}, **flags.additional_config}
    if isinstance(given := flags.additional_config["ktir"], dict):  # The worker refuses all else.
        given |= options
    return flags


def serve(arguments: Sequence[str], options: Mapping[str, object]) -> None:
    flags = parse(arguments, options)
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.entrypoints.common.startup import cli_env_setup
    from vllm.logger import configure_logging_from_args

    cli_env_setup()
    configure_logging_from_args(flags)
    command = ServeSubcommand()
    command.validate(flags)
    try:
        command.cmd(flags)
    except (
        RuntimeError
    ) as error:  # The engine has a process of its own, which has logged the cause.
        raise Error(f"vLLM stopped: {error}") from error
