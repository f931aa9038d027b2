"""Judges an array that has come to rest: is it deadlocked, or is anything left in flight?"""

from collections import deque

from npuc.simulator.design import RELEASE, Lock
from npuc.simulator.engine import state
from npuc.simulator.engine.rest import is_stuck, is_unsynced
from npuc.simulator.errors import SimulatorFault
from npuc.simulator.image import Image
from npuc.simulator.names import Names
from npuc.simulator.registers import Field

_MAX_LINES = 16


def deadlock(image: Image) -> SimulatorFault:
    """Follows the waits outwards from the stream's sync."""
    waits = _Waits(image)
    return SimulatorFault("deadlock", waits.story([image.machine]), image.machine.position)


def leftovers(image: Image) -> SimulatorFault:
    """What the next dispatch would find, though the stream has ended."""
    waits = _Waits(image)
    names, machine = waits.names, image.machine
    lines, stuck, offsets = [], [], []
    for port, channel in image.channels.items():
        task = names.current_task(channel)
        if is_stuck(channel):
            stuck.append(channel)
            offsets += [task.stream_offset] if task.stream_offset >= 0 else []
        if channel.fifo_count:
            lines.append(f"{channel.fifo_count} words wait in the route to {port}")
        if channel.tokens.value:
            lines.append(f"no sync takes the token of {port}")
        if is_unsynced(channel) and channel not in stuck:
            last = channel.tasks[(channel.finished - 1) % state.TASK_RING]
            lines.append(f"no sync waits for {port} to finish {names.task(last)}")
            offsets.append(last.stream_offset)
    if stuck:
        lines.append(waits.story(stuck))
    details = "\n  ".join(["the stream has ended, but", *lines])
    return SimulatorFault("data left in flight", details, min(offsets, default=machine.position))


class _Waits:
    def __init__(self, image: Image) -> None:
        self.image, self.names = image, Names(image)

    def story(self, roots: list[state.Channel] | list[state.Machine]) -> str:
        """A line for each agent that the roots wait for, depth first."""
        pending: deque[state.Agent] = deque(roots)
        seen, lines = set(pending), []
        while pending:
            line, awaited = self.wait_of(pending.pop())
            lines.append(line)
            fresh = [agent for agent in dict.fromkeys(awaited) if agent not in seen]
            seen.update(fresh)
            pending.extend(reversed(fresh))
        if len(lines) > _MAX_LINES:
            lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES} more wait in their turn"]
        return "\n  ".join(lines)

    def wait_of(self, agent: state.Agent) -> tuple[str, list[state.Agent]]:
        names = self.names
        if agent.kind == state.Kind.STREAM:
            channel = next(c for c in names.ports if c.tokens == agent.awaited)
            line = f"{names.doing(agent)} waits for a token from {names.agent(channel)}"
            if not channel.token_route:
                line += ", whose tile has no packet flow for tokens"
            return line, [channel]
        if agent.kind == state.Kind.CHANNEL:
            channel = state.Channel(agent.address)
            if channel.phase == state.Phase.IDLE:
                done = (
                    "has finished all its tasks" if channel.finished else "was never given a task"
                )
                return f"{names.agent(channel)} {done}", []
            if channel.phase == state.Phase.MOVING:
                return self.transfer_wait(channel)
        elif not agent.awaited:
            finished = state.Core(agent.address).pause == state.Pause.FINISHED
            return f"{names.agent(agent)} {'has ended' if finished else 'loops without end'}", []
        lock, wanted = agent.awaited, agent.wanted
        if not lock:
            return f"{names.doing(agent)} runs without end", []
        givers = [giver for giver in self.givers(lock) if giver != agent]
        goal = f"reach {-wanted}" if wanted < 0 else f"equal {wanted}"
        line = f"{names.doing(agent)} waits for {names.lock(lock)} to {goal}; it holds {lock.value}"
        if not givers:
            return f"{line}, and nothing else releases it", self.suspects(lock, agent)
        return f"{line}, and {' or '.join(map(names.agent, givers))} would release it", givers

    def transfer_wait(self, channel: state.Channel) -> tuple[str, list[state.Agent]]:
        names, port = self.names, self.names.ports[channel]
        flows = self.image.design.flows
        peers: list[state.Agent] = [
            self.image.channels[f.source] for f in flows if f.destination == port
        ]
        if channel.sends and channel.current:
            receivers = [route.receiver for route in channel.current]
            fullest = max(receiver.fifo_count for receiver in receivers)
            peers = [receiver for receiver in receivers if receiver.fifo_count == fullest]
        length = channel.tile.descriptors[channel.descriptor].fields[Field.LENGTH]
        amount = f"{channel.remaining} of its {length} words"
        who = " and ".join(map(names.agent, dict.fromkeys(peers)))
        if not peers:
            packets = any(flow.source == port for flow in flows)
            lack = "no packet id for its flows" if packets else "no flow"
            return f"{names.doing(channel)} has {amount} to move, but {lack}", []
        if channel.sends:
            return f"{names.doing(channel)} has {amount} to send, and waits for {who}", peers
        return f"{names.doing(channel)} starves: it lacks {amount}, from {who}", peers

    def suspects(self, lock: state.Lock, waiter: state.Agent) -> list[state.Agent]:
        """With nobody to release a lock, the likely culprit is the core of its tile."""
        tile = self.names.locks[lock][0]
        return [
            record
            for core, record in self.image.cores.items()
            if core.tile == tile and record != waiter
        ]

    def givers(self, lock: state.Lock) -> list[state.Agent]:
        """All whose code or descriptors release the lock."""
        image, (tile, number) = self.image, self.names.locks[lock]
        found: list[state.Agent] = []
        for core, record in image.cores.items():
            for op in core.program.walk():
                if op.name == "aie.use_lock" and op.attributes["action"] == RELEASE:
                    resource = image.design.resources.get(op.operands[0])
                    if isinstance(resource, Lock) and image.lock(resource) == lock:
                        found.append(record)
        record_of_tile = image.tiles.get(tile, image.outside.east)
        for index in range(tile.kind.descriptors):
            descriptor = record_of_tile.descriptors[index]
            fields = descriptor.fields
            releases = descriptor.channel and descriptor.decoded and fields[Field.RELEASE_VALUE]
            if releases and fields[Field.RELEASE_ID] == number + record_of_tile.layout.own_locks:
                found.append(descriptor.channel)
        if lock.last_giver and lock.last_giver != image.machine:
            found.append(lock.last_giver)
        return list(dict.fromkeys(found))
