"""The formats of Slurm and Kubernetes."""

from fabwatch.formats.schedulers import topology_conf
from fabwatch.formats.schedulers.saved import job_format
from fabwatch.offline.inspection.contents import Contents, InputFile, running_jobs

_NO_PORTS = (
    "topology.conf has no port numbers: a link says only which switch or block a node belongs to,"
    " and each port is named after its far end"
)


def read_jobs(file: InputFile) -> Contents | None:
    if not (saved := job_format(file.head)):
        return None
    listing = saved.parse(file.text())
    contents = running_jobs(saved.name, listing.running(), len(listing.entries))
    contents.warnings += listing.warnings
    return contents


def read_topology_conf(file: InputFile) -> Contents:
    topology = topology_conf.parse_topology_conf(file.text())
    return Contents("slurm-topology", topology.nodes, topology.links, warnings=[_NO_PORTS])
