# BRIDGE
from ferrule.frontend.dispatcher import Dispatcher

run_pooling = Dispatcher.run_pooling
