"""Run with: pytest -n 4 --ninelives-shared workers.scenarios:outbox -k in_one_step"""

from workers import mail


def test_taking_in_one_step(ninelives_shared):
    mail.work(ninelives_shared)


def test_taking_in_two_steps(ninelives_shared):
    """This test passes on each worker. Only the merged history shows its bug."""
    mail.work(ninelives_shared, mail.take_in_two_steps)
