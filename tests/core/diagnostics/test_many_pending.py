from ranks import run_script


def test_a_deadlock_is_found_among_many_long_names(tmp_path):
    body = """
    hvd.init()
    one = torch.ones(1)
    handles = [hvd.allreduce_async(one, name=f"{hvd.rank()}/{at:0400}") for at in range(50_000)]
    hvd.synchronize(handles[-1])
    """
    code, output = run_script(tmp_path, body, timeout=90)
    assert code == 1 and "Deadlock: ranks 0, 1 wait for each other" in output, output[-3000:]
