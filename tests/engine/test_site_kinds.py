import pickle

import torch

from isv_lens import Head, Mlp, Resid


def test_sites_of_different_kinds_differ():
    sites = [Head(3, 0), Mlp(3), Resid(3)]
    assert [[a == b for b in sites] for a in sites] == torch.eye(3).bool().tolist()
    assert [[a != b for b in sites] for a in sites] == (~torch.eye(3).bool()).tolist()
    assert len({*sites, *pickle.loads(pickle.dumps(sites))}) == 3
    assert Mlp(3) not in {Head(3, 0): 1}


def test_a_site_is_still_a_pair():
    assert Head(3, 0) == (3, 0) != Head(3, 1)
    assert Head(3, 0) != "3.0"
    assert {Head(3, 0): 1}[3, 0] == {(3, 0): 1}[Head(3, 0)]
    assert torch.arange(8).view(4, 2)[Head(3, 1)] == 7
