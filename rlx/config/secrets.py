"""Keeping secrets out of stored files: a config names the variable that holds a secret.

Such a *reference* stands in a `TrainConfig`, and in every file made from it. It has two forms:

    ${oc.env:NAME}           A secret. Any value will do, so that it can be rotated.
    ${rlx.env:NAME,DIGEST}   Text that may be a secret or a setting. The digest tells runs apart.

`concealed` replaces secrets by references, `revealed` reads the references for the user's code, and
`masked` prepares a config to be compared or shown. docs/secrets.md has the rules for users.
"""

import functools
import hashlib
import io
import os
import pickle
import re
from collections.abc import Callable, Mapping
from typing import Any

from rlx.errors import InputError
from rlx.system import objects
from rlx.system.redaction import URI_PASSWORD, watch_variable

REFERENCE = re.compile(r"\$\{(?:oc|rlx)\.env:(\w+)(?:,(v[0-9a-f]{6}))?\}")
MASK = "<secret>"
# A secret that was written out is put in a variable with this prefix, which children inherit.
_OWN_PREFIX = "RLX_SECRET_"
_DECODED = re.compile(r"\$\{oc\.decode:(.*)\}", re.DOTALL)
_WITH_DEFAULT = re.compile(r"\$\{oc\.env:\s*(\w+)\s*,\s*([^${}]+)\}")

# Hydra's SLURM launcher writes these keys into a job's script, so they cannot hold a secret.
SCRIPT_KEYS = [f"hydra.launcher.{key}" for key in ("setup", "additional_parameters", "srun_args")]

# What a name suggests. Names are matched in snake_case.
_SECRET_NAME = re.compile(
    r"(pass(word|wd|phrase)|secret|credentials?|authorization|webhook(_url)?"
    r"|(api|access|secret|private|license|auth|signing|encryption|subscription)_?keys?"
    r"|(api|access|auth|bearer|refresh|session|bot|hf|github|slack)_?token"
    r"|_(pass|pwd|creds)(?<!first_pass)(?<!single_pass)|^(pass|pwd|creds))(_?\d+)?$"
)
# These names may also be those of settings: key=red, token=BTC.
_DOUBTFUL_NAME = re.compile(r"(token|(^|_)(key|auth|cookie|sig))(_?\d+)?$")
_INNOCENT_NAME = re.compile(
    r"(^|_)(obs|observation|state|action|reward|goal|info|stats|image|pixel|mask|metric|sort|dict"
    r"|column|index|cache|env|task|level|p?rng|random)_key$|(^|_)(pad|eos|bos|start|end|stop)_token$"
)
# What a value suggests.
_TICKER = re.compile(r"[A-Z]{1,5}")  # a symbol in trading, such as BTC
_PLAIN_WORDS = re.compile(rf"[A-Za-z]?[a-z]{{0,11}}([_ -][a-z]{{1,12}}){{0,2}}|{_TICKER.pattern}")
_URI_TOKEN = re.compile(r"(https?://)([^/\s:@]+)(?=:?@)")
_PARAMETER = re.compile(r"(?<![\w-])([\w-]+)=([^\s&;]+)")
_NUMBER = r"[-+]?(\d{1,5}(_?000)*|\d{0,9}\.\d*)(e[-+]?\d{1,3})?|true|false|null|none"
_NUMBERS = re.compile(rf"[\[\s]*(({_NUMBER})([\[\],\s]+|$))*+", re.IGNORECASE)
_PATH = re.compile(
    r"(?![A-Za-z0-9+/=]{32,}$)(~|\.\.?)?/[^:?=@]*"
    r"|[^:?=@]*\.(csv|tsv|json|ya?ml|xml|txt|parquet|np[yz]|pkl|pt|h5|zip|db)"
)

# The secrets that this command has put into variables, by the variable's name.
_held: dict[str, str] = {}


# Telling secrets from settings.


def looks_secret(name: str) -> bool:
    """Return True if a key's or a variable's name suggests a secret, as BROKER_KEY does.

    Only the last part of a dotted key counts.
    """
    is_doubtful = _has_name(name, _DOUBTFUL_NAME) and not _has_name(name, _INNOCENT_NAME)
    return is_doubtful or _is_surely_secret(name)


def _is_surely_secret(name: str) -> bool:
    return name != "PWD" and _has_name(name, _SECRET_NAME)


def is_under_secret_key(key: str) -> bool:
    """Return True for a key such as env.kwargs.password or env.kwargs.credentials.user."""
    return any(map(_is_surely_secret, key.split(".")[2:]))


def _has_name(name: str, pattern: re.Pattern[str]) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name.rpartition(".")[2]).lower()
    return bool(pattern.search(words))


def _is_plain_setting(text: str) -> bool:
    """Return True for text that is clearly not a secret: numbers, a boolean or a path."""
    return bool(_NUMBERS.fullmatch(text) or _PATH.fullmatch(text))


def _is_placeholder(default: str) -> bool:
    """Return True if the default of a secret's variable is only a word such as `demo`."""
    return bool(_PLAIN_WORDS.fullmatch(default)) or _is_plain_setting(default)


def _has_password(text: str) -> bool:
    return _without_passwords(text, lambda _: "") != text


def _surely_has_password(text: str) -> bool:
    """Unlike `_has_password`, this passes over `?key=` and the like, as in a table of links."""
    if "://" in text and URI_PASSWORD.search(text):
        return True
    return "=" in text and any(_is_surely_secret(name) for name, _ in _PARAMETER.findall(text))


def goes_to_user_code(key: str) -> bool:
    """Return True if a key's value is an argument of the user's code, such as env.kwargs.size."""
    from rlx.config.schema import traits_of  # the schema imports this module

    is_import_path = key in ("env.wrappers", "callbacks") or key.endswith("._target_")
    return traits_of(key).for_user_code and not is_import_path


def _may_hold_secret(key: str) -> bool:
    from rlx.config.schema import traits_of

    if key.startswith("hydra."):
        return not key.startswith(tuple(SCRIPT_KEYS))
    return traits_of(key).may_hold_secret or goes_to_user_code(key)


def _check_may_hold_secret(key: str) -> None:
    if not _may_hold_secret(key):
        raise InputError(
            f"{key} is given what looks like a secret, and its value would be stored with the run. "
            "Have your code read the secret from an environment variable, which every job "
            "inherits. If it is no secret, give its variable or key another name."
        )


# From secrets to references.


def stored_form(variable: str, key: str, written_at: str, *, default: str | None = None) -> str:
    """Return what `key` stores for `${oc.env:variable}`: a setting's value, or else a reference.

    `written_at` is the key that holds the interpolation, which `key` may have read in turn.
    `default` is the interpolation's default, and is given only if the variable is not set.
    """
    text = os.environ[variable] if default is None else default
    is_secret = (
        variable.startswith(_OWN_PREFIX)
        or _is_surely_secret(variable)
        or _is_surely_secret(written_at)
        or is_under_secret_key(key)
        or (looks_secret(variable) and not _TICKER.fullmatch(text))
    )
    if default is not None:
        is_harmless = not is_secret or _is_placeholder(default) or "${" in default
        return default if is_harmless else _hide(default, key, hold=True)
    for_user_code = goes_to_user_code(key)
    if is_secret or (_has_password(text) and not for_user_code):
        _check_may_hold_secret(key)
        watch_variable(variable)
        return f"${{oc.env:{variable}}}" if text else ""
    if for_user_code and (looks_secret(key) or not _is_plain_setting(text)):
        watch_variable(variable)
        return f"${{rlx.env:{variable},{_digest(text)}}}"
    return text


def concealed(value: Any, key: str = "", *, hold: bool = True) -> Any:
    """Return a key's value with a reference in place of each secret that is written out in it.

    With `hold`, each secret is put into its variable, for this process and its children. Turn that
    off for a copy that is only shown or sent.
    """
    if isinstance(value, Mapping):
        prefix = f"{key}." if key else ""
        return {name: concealed(item, f"{prefix}{name}", hold=hold) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [concealed(item, key, hold=hold) for item in value]
    if isinstance(value, str) and not objects.is_handle(value):
        return _concealed_text(value, key, hold)
    if type(value) is int and abs(value) >= 1000 and is_under_secret_key(key):  # such as a PIN
        return f"${{oc.decode:{_hide(str(value), key, hold)}}}"
    return value


def _concealed_text(text: str, key: str, hold: bool) -> str:
    text = _WITH_DEFAULT.sub(lambda match: _without_secret_default(match, key, hold), text)
    if "${" not in text and text not in ("", "???", MASK) and not _PATH.fullmatch(text):
        if is_under_secret_key(key):
            return _hide(text, key, hold)
        if looks_secret(key) and _may_hold_secret(key):  # the name leaves doubt
            innocent = _PLAIN_WORDS if _has_name(key, re.compile("key$")) else _TICKER
            if not innocent.fullmatch(text):
                return _hide(text, key, hold, may_rotate=False)
    return _without_passwords(text, lambda password: _hide(password, key, hold))


def _without_secret_default(match: re.Match[str], key: str, hold: bool) -> str:
    """Take the default out of `${oc.env:NAME,DEFAULT}`, if that default is a secret."""
    variable, default = match[1], match[2].strip().strip("'\"")
    is_secret = looks_secret(key) or looks_secret(variable) or _has_password(default)
    if not is_secret or _is_placeholder(default):
        return match[0]
    return f"${{oc.env:{variable}}}" if variable in os.environ else _hide(default, key, hold)


def _without_passwords(text: str, replace: Callable[[str], str]) -> str:
    """Apply `replace` to each password or token in a URI or a connection string."""

    def in_uri(match: re.Match[str]) -> str:
        return match[0] if _is_hidden(match[2]) else match[1] + replace(match[2])

    def in_parameter(match: re.Match[str]) -> str:
        is_secret = looks_secret(match[1]) if "://" in text else _is_surely_secret(match[1])
        is_shell_variable = re.match(r'"?\$([A-Z_]+"?$|\()', match[2])
        if not is_secret or _is_hidden(match[2]) or is_shell_variable:
            return match[0]
        return f"{match[1]}={replace(match[2])}"

    return _PARAMETER.sub(in_parameter, _URI_TOKEN.sub(in_uri, URI_PASSWORD.sub(in_uri, text)))


def _is_hidden(text: str) -> bool:
    return "${" in text or text.startswith("<secret")


def _hide(secret: str, key: str, hold: bool, *, may_rotate: bool = True) -> str:
    """Return a reference, to a variable named after the key, for a secret that was written out."""
    name = first = _OWN_PREFIX + re.sub(r"[^A-Z0-9]+", "_", key.upper())
    if hold:
        _check_may_hold_secret(key)
        count = 1  # a sweep may give one key several secrets
        while _held.setdefault(name, secret) != secret:
            count += 1
            name = f"{first}__{count}"
        os.environ[name] = secret
        watch_variable(name)
    return f"${{oc.env:{name}}}" if may_rotate else f"${{rlx.env:{name},{_digest(secret)}}}"


def masked(value: Any, key: str = "") -> Any:
    """Return a stored value as it is compared and shown: each rotatable secret becomes MASK."""

    def mask_reference(match: re.Match[str]) -> str:
        if match[2]:  # it has a digest, which tells runs apart
            return match[0]
        # A sweep over several secrets for one key makes different experiments.
        count = re.fullmatch(rf"{_OWN_PREFIX}\w+__(\d+)", match[1])
        return f"<secret {count[1]}>" if count else MASK

    def mask(part: Any) -> Any:
        if isinstance(part, Mapping):
            return {name: mask(item) for name, item in part.items()}
        if isinstance(part, list):
            return [mask(item) for item in part]
        if not isinstance(part, str):
            return part
        return REFERENCE.sub(mask_reference, part).replace(f"${{oc.decode:{MASK}}}", MASK)

    return mask(concealed(value, key, hold=False))


def forget_held_secrets() -> None:
    """Let a new command in this process reuse the variables of an earlier command."""
    _held.clear()


def held_variables() -> dict[str, str]:
    """Return the variables of this command's secrets, to pass to a process that is running."""
    return {name: text for name, text in os.environ.items() if name.startswith(_OWN_PREFIX)}


def watch_references(values: Any) -> None:
    """Keep the values of all variables that `values` refers to out of the logs."""
    for match in REFERENCE.finditer(str(values)):
        watch_variable(match[1])


# From references to secrets.


class _Secret(str):
    """Text with a secret in it. It pickles as its reference, so no saved state holds it."""

    reference: str

    def __reduce__(self) -> tuple[Any, ...]:
        return revealed, (self.reference,)


def revealed(value: Any, key: str = "A saved value", *, with_objects: bool = True) -> Any:
    """Return a value for the user's code: each reference is read, and each handle is loaded."""
    reveal = functools.partial(revealed, with_objects=with_objects)
    if isinstance(value, Mapping):
        return {name: reveal(item, f"{key}.{name}") for name, item in value.items()}
    if isinstance(value, list):
        return [reveal(item, key) for item in value]
    if with_objects and objects.is_handle(value) and goes_to_user_code(key):
        return objects.load(value, key)
    if not isinstance(value, str) or not REFERENCE.search(value):
        return value
    decoded = _DECODED.fullmatch(value)
    written = decoded[1] if decoded else value
    text = REFERENCE.sub(lambda match: _read_variable(match[1], match[2], key), written)
    if decoded:
        from omegaconf import OmegaConf

        settings = OmegaConf.create({"text": text, "value": "${oc.decode:${text}}"})
        return OmegaConf.to_container(settings, resolve=True)["value"]  # type: ignore[index,call-overload]
    secret = _Secret(text)
    secret.reference = value
    return secret


def check_variables(settings: Mapping[str, Any]) -> None:
    """Raise unless every variable that a run's settings refer to has the value that it needs."""
    for key, value in settings.items():
        if key != "from_seed":
            revealed(value, key, with_objects=False)


def _read_variable(variable: str, digest: str | None, key: str) -> str:
    watch_variable(variable)
    if variable not in os.environ:
        raise InputError(
            f"{key} comes from the environment variable {variable}, which is not set. rlx stores "
            f"nothing that may be a secret. Set it, and try again: export {variable}=VALUE"
        )
    if digest and digest != _digest(os.environ[variable]):
        raise InputError(
            f"{key} comes from the environment variable {variable}, which had another value when "
            "the run was made. Set it back. If it is a secret that has been rotated, put it in a "
            f"variable whose name says so, and add '{key}=${{oc.env:MY_SECRET}}'."
        )
    return os.environ[variable]


@functools.cache
def _digest(text: str) -> str:
    """Return a hash that tells settings apart, but is too slow and short to help guess a secret."""
    setting = _without_passwords(text, lambda _: "").encode(errors="surrogateescape")
    return "v" + hashlib.scrypt(setting, salt=b"rlx", n=2**14, r=8, p=1, dklen=3).hex()


# Pickling a user's function or class, which may have captured a secret.


def pickle_without_secrets(value: Any, key: str, references: Mapping[str, str] = {}) -> bytes:
    """Pickle as cloudpickle does, but store a reference in place of each secret.

    The password in a URI or a connection string becomes a variable that is named after `key`.
    `references` has further texts that are secrets, each with its reference.
    """
    import cloudpickle  # every command imports this module, and few need cloudpickle

    variables = _secret_variables()

    def hide(password: str) -> str:
        # Code also has templates and examples, for which a resume should not have to ask.
        is_example = password.startswith(("{", "%", "<")) or _SECRET_NAME.match(password.lower())
        return password if is_example else _hide(password, key, hold=True)

    class Pickler(cloudpickle.Pickler):
        def reducer_override(self, obj: Any) -> Any:
            if type(obj) is not functools.partial:
                return super().reducer_override(obj)
            keywords = {
                name: concealed(item, f"env.kwargs.{name}") if isinstance(item, str) else item
                for name, item in obj.keywords.items()
            }
            return functools.partial, (obj.func,), (obj.func, obj.args, keywords, vars(obj))

        def persistent_id(self, obj: Any) -> bytes | None:
            if type(obj) is not str:
                return None
            obj = references.get(obj, obj)
            for secret, name in variables.items():
                obj = obj.replace(secret, f"${{oc.env:{name}}}")
            if _surely_has_password(obj):
                obj = _without_passwords(obj, hide)
            # The id is bytes, because pickle would ask for the id of a string id in turn.
            return obj.encode(errors="surrogatepass") if REFERENCE.search(obj) else None

    Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def unpickle_with_secrets(data: bytes) -> Any:
    """Load what `pickle_without_secrets` wrote, with the current value of each variable."""
    return _RevealingUnpickler(io.BytesIO(data)).load()


class _RevealingUnpickler(pickle.Unpickler):
    def persistent_load(self, stored: bytes) -> str:
        text = revealed(stored.decode(errors="surrogatepass"), "A value in env=")
        return "".join(text)  # a plain str, as the original was


def _secret_variables() -> dict[str, str]:
    """Map the value of each variable that looks secret to its name, with the longest first."""
    found = {
        text: name
        for name, text in os.environ.items()
        if len(text) >= 6 and (looks_secret(name) or _has_password(text))
        if not _is_placeholder(text) and not name.startswith(_OWN_PREFIX)
    }
    return {text: found[text] for text in sorted(found, key=len, reverse=True)}
