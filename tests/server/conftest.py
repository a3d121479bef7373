from tests.support.shared_servers import *  # noqa: F403  # BRIDGE: this file goes
