from . import _testing as _testing
from . import channel as channel
from . import delta as delta
from . import devices as devices
from . import segment as segment
from . import tensor as tensor
from . import transfer as transfer

VERSION: str
