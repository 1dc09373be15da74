"""Output of ibstat, from one host or from many through pdsh."""


def ibstat(*states, sm_lid=1):
    return "".join(
        f"CA 'mlx5_{at}'\n\tPort 1:\n\t\tState: {state}\n\t\tPhysical state: LinkUp\n"
        f"\t\tRate: 400\n\t\tSM lid: {sm_lid}\n\t\tLink layer: InfiniBand\n"
        for at, state in enumerate(states)
    )


def prefixed(**hosts):
    return "".join(f"{host}: {x}\n" for host, text in hosts.items() for x in text.splitlines())
