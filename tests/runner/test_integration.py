"""What Ray and Spark take from the launcher."""

from horovod.runner._integration import as_interfaces


def test_network_interfaces_keep_the_order_that_the_user_gave():
    assert as_interfaces(["ib0", "eth0"]) == ["ib0", "eth0"] and as_interfaces({"ib0", "eth0"}) == ["eth0", "ib0"]
    assert as_interfaces("ib0") == ["ib0"] and as_interfaces(None) == []
