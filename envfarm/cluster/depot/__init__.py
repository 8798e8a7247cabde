"""How images, the guest kernel, snapshots, models and checkpoints travel between nodes.

    depot.py        the controller's side: it builds images, and says what a task needs
    address.py      a node's side: it fetches those into its own cache
    keeper.py       an actor beside the controller, which uploads from the controller's cache
    snapshots.py    one host of each type builds a snapshot, and the rest fetch it
    bundle.py       a folder in the store; store.py is the store, with retries
    ray_files.py    the default store: a folder that the keeper serves

Nothing is uploaded to the default store until a node with another cache asks for it.
"""

from envfarm.cluster.depot.address import DepotAddress, Parcel, Shipment
from envfarm.cluster.depot.depot import Depot

__all__ = ["Depot", "DepotAddress", "Parcel", "Shipment"]
