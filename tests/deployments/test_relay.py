import asyncio

from deployments.relay import Receiver, Sender
from engine.types import Output

OUTPUT = Output(7, "東", -0.5, ((7, -0.5), (9, -2.0)), None)


async def delivered_with(change):
    got, arrived = [], asyncio.Event()
    receiver = Receiver(lambda *item: (got.append(item), arrived.set()))
    address = await receiver.listen("127.0.0.1")
    for target, items in ((change(address), [("a", 0, None), ("b", 3, OUTPUT)]), (address, [("last", 0, None)])):
        sender = Sender()
        await sender.connect(target)
        sender.send([(target, *item) for item in items])
        await asyncio.sleep(0.1)
    await arrived.wait()
    return got


def test_outputs_arrive_as_they_were_sent():
    assert asyncio.run(delivered_with(lambda address: address))[:2] == [("a", 0, None), ("b", 3, OUTPUT)]


def test_a_sender_without_the_secret_is_not_heard():
    assert asyncio.run(delivered_with(lambda address: address._replace(secret=bytes(32)))) == [("last", 0, None)]
