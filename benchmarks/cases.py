"""The benchmark cases: the settings of rankbench and of each peer, and the target speedup."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from measurement import SOURCES, Workload

from rankbench.base.registry import find_ranker


@dataclass(frozen=True)
class Case:
    name: str
    data: str
    ours: Workload
    peers: list[Workload]
    target: float
    """The target ratio of the fastest peer's time to rankbench's."""
    quality: float | None = None
    """If set, the NDCG@10 to reach, as a fraction of the best peer's after all of its epochs.

    rankbench runs the fewest epochs that reach it. With a fraction below 1, so do the peers.
    """
    reports_quality: bool = False
    """Whether to report the NDCG@10 of the given epochs, without a `quality` to reach."""


def create_ours(ranker: str, task: str = "fit", **params) -> Workload:
    return Workload("rankbench", task, {"ranker": ranker, **params})


def get_epoch_params(ranker: str, epochs: int) -> dict:
    """Return `epochs` as a parameter dict, which is empty if the ranker has no such parameter."""
    return {"epochs": epochs} if "epochs" in find_ranker(ranker).get_declared_parameters() else {}


def get_fixed_params(ranker: str, **params) -> dict:
    """Return all parameters, so that no default, such as `factors`, is derived from the data."""
    return find_ranker(ranker)(**params).params


def add_single_threaded(*peers: Workload) -> list[Workload]:
    """Add a one-thread copy of each peer, since threads that update shared rows can be slower."""
    return [*peers, *(replace(peer, threads=1) for peer in peers)]


def create_bpr_speed_cases() -> Iterator[Case]:
    """Time the whole fit with equal epochs, and so with equal numbers of triples."""
    epochs = {"ml-100k": 100, "ml-1m": 40, "gowalla": 20, "large": 2}
    targets = {"ml-100k": 8, "ml-1m": 14, "gowalla": 14, "large": 5}
    for data in SOURCES:
        for factors in (64, 32, 100, 256):
            params = {"factors": factors, "epochs": epochs[data]}
            peers = add_single_threaded(
                Workload("implicit", "fit_bpr", params), Workload("cornac", "fit_bpr", params)
            )
            target = targets[data] if factors == 64 else 4
            yield Case(f"bpr-{factors}", data, create_ours("bpr", **params), peers, target)


def create_bpr_thread_cases() -> Iterator[Case]:
    for data in ("ml-1m", "gowalla"):
        two_threads = create_ours("bpr", epochs=50)
        yield Case("bpr-threads", data, two_threads, [replace(two_threads, threads=1)], 1.7)


def create_quality_cases() -> Iterator[Case]:
    """Time to equal quality at 64 factors, with settings selected on the validation data."""

    def create_peer(name: str, task: str, epochs: int, **params) -> Workload:
        return Workload(name, task, {"factors": 64, "epochs": epochs, **params})

    # Cornac's validation curve stops rising at 140 epochs, so more would only add to its time.
    # bpr is the same algorithm, with uniform negatives. bpr-dns is another, for comparison.
    cornac = add_single_threaded(
        create_peer("cornac", "fit_bpr", 140, learning_rate=0.03, lambda_reg=0.01)
    )
    for ranker in ("bpr", "bpr-dns"):
        workload = create_ours(ranker, learning_rate=0.15)
        yield Case(f"{ranker}-quality", "ml-1m", workload, cornac, 10, quality=1)

    lightfm = create_peer(
        "lightfm", "fit_warp", 15, learning_rate=0.06, user_alpha=1e-4, item_alpha=1e-4
    )
    warp = create_ours("warp", max_draws=7, learning_rate=0.08)
    yield Case("warp", "ml-1m", warp, add_single_threaded(lightfm), 8, quality=0.99)

    for data, our_params, irspack, implicit in (
        ("ml-1m", (3, 45), {"alpha0": 0.3, "reg": 0.01}, {"alpha": 5, "regularization": 60}),
        ("gowalla", (30, 20), {"alpha0": 0.01, "reg": 0.003}, {"alpha": 30, "regularization": 20}),
    ):
        peers = [
            create_peer("irspack", "fit_ials", 10, **irspack),
            create_peer("implicit", "fit_ials", 10, **implicit),
        ]
        ials = create_ours("ials", alpha=our_params[0], regularization=our_params[1])
        yield Case("ials", data, ials, peers, 2, quality=0.99)


def create_composite_cases() -> Iterator[Case]:
    """Time to equal quality for fpmc and hybrid-bpr. LightFM and RecTools have no FPMC."""
    # The peers read only the last item, so that is rankbench's model here too.
    fpmc = create_ours("fpmc", factors=64, history_length=1)
    cornac = {"epochs": 2, "loss": "ce", "batch_size": 512, "n_sample": 128, "learning_rate": 0.1}
    recbole = {"epochs": 5, "train_batch_size": 8192, "learning_rate": 0.005}
    peers = [
        Workload(library, "fit_fpmc", {"factors": 64, **params})
        for library, params in (("cornac", cornac), ("recbole", recbole))
    ]
    yield Case("fpmc", "ml-1m-next", fpmc, peers, 8, quality=0.99)

    # WARP is LightFM's more accurate loss here, and the hardest sampler is its counterpart.
    warp = {"factors": 64, "epochs": 10, "id_weight": 0, "learning_rate": 0.09}
    warp |= {"max_sampled": 30, "user_alpha": 5e-5, "item_alpha": 5e-5}
    peers = add_single_threaded(Workload("lightfm", "fit_hybrid_warp", warp))
    yield Case("hybrid-bpr", "citeulike-t", create_ours("hybrid-bpr"), peers, 8, quality=0.99)


def create_evaluation_cases() -> Iterator[Case]:
    """rankbench computes all accuracy metrics and exact AUC; the peers only top-10 metrics."""
    peers = [
        Workload("irspack", "evaluate", {"own_product": is_native}) for is_native in (True, False)
    ]
    peers += [Workload("implicit", "evaluate", {"blas_threads": n}) for n in (1, None)]
    for data in SOURCES:
        yield Case("evaluate", data, Workload("rankbench", "evaluate"), peers, 2.5)
    # On small data, warm-up dominates the first call, whereas tuning makes hundreds of calls.
    ours, *others = (
        workload.replace_params(calls=5) for workload in (Workload("rankbench", "evaluate"), *peers)
    )
    yield Case("evaluate-again", "ml-100k", ours, others, 2.5)


def create_item_model_cases() -> Iterator[Case]:
    """Fit and evaluation together, with settings that give both sides the same model.

    irspack counts an item as one of its own neighbours, so it gets one more. Its RP3beta prunes
    incoming walks, does not normalise, and on binary data computes alpha = 1 whatever it is given.
    """
    walk = {"alpha": 1.0, "beta": 0.4}
    our_walk = {"neighbours": 200, "prune": "incoming", "normalize": False, **walk}
    cosine = {"top_k": 101, "normalize": True, "transpose": True}
    for data, user_count in {"ml-100k": 943, "ml-1m": 6040, "gowalla": 29_858}.items():
        # Equivalent to rankbench's l1 and l2 below.
        elastic_net = {"alpha": 200 / user_count, "l1_ratio": 0.005, "tol": 1e-3}
        models = [
            ("item-knn", {"neighbours": 100}, "CosineKNN", cosine),
            ("rp3beta", our_walk, "RP3beta", {"top_k": 201, **walk}),
            ("ease", {"regularization": 300}, "DenseSLIM", {"reg": 300}),
            ("slim", {"l1": 1, "l2": 199, "tolerance": 1e-3}, "SLIM", elastic_net),
        ]
        for ranker, params, recommender, peer_params in models[: 2 if data == "gowalla" else None]:
            peer_params = {"recommender": recommender, **peer_params}
            peer = Workload("irspack", "fit_and_evaluate", peer_params)
            yield Case(ranker, data, create_ours(ranker, "fit_and_evaluate", **params), [peer], 2)


def create_torch_cases() -> Iterator[Case]:
    """Equal epochs, model sizes and batch sizes."""

    def create_recbole(model: str, epochs: int, batch_size: int, **settings) -> Workload:
        sizes = {"epochs": epochs, "train_batch_size": batch_size}
        return Workload("recbole", "fit", {"model": model, **sizes, **settings})

    lenskit = Workload("lenskit", "fit_bpr", {"factors": 64, "epochs": 3, "batch_size": 8192})
    bpr = create_ours("bpr", backend="torch", epochs=3, batch_size=8192)
    yield Case("bpr-torch", "ml-1m", bpr, [create_recbole("BPR", 3, 8192), lenskit], 5)

    lightgcn = create_ours("lightgcn", layers=3, epochs=1, batch_size=32768)
    yield Case("lightgcn", "ml-1m", lightgcn, [create_recbole("LightGCN", 1, 32768, n_layers=3)], 2)

    # At this batch size, simgcl contrasts all users and items of a batch. RecStudio's negatives in
    # the contrastive loss are all nodes, whereas the paper's and rankbench's are the batch's.
    sizes = {"epochs": 1, "batch_size": 4096}
    recstudio = Workload("recstudio", "fit", {"model": "SimGCL", "n_layers": 2, **sizes})
    yield Case("simgcl", "ml-1m", create_ours("simgcl", layers=2, **sizes), [recstudio], 2)

    plain, bsl = Workload("torch", "fit_bsl", {"epochs": 40}), create_ours("bsl-mf", epochs=40)
    yield Case("bsl-mf", "gowalla", bsl, [plain], 2, reports_quality=True)

    vae = create_recbole("MultiVAE", 5, 512, mlp_hidden_size=[256], latent_dimension=128)
    yield Case("mult-vae", "ml-1m", create_ours("mult-vae", epochs=5, batch_size=512), [vae], 2)

    # RecBole counts a batch in labelled pairs, and rankbench in positives with four negatives each.
    shapes = {"mf_embedding_size": 32, "mlp_embedding_size": 16, "mlp_hidden_size": [32, 16]}
    sampling = {"distribution": "uniform", "sample_num": 4}
    neumf = create_recbole(
        "NeuMF", 1, 8 * 2048, **shapes, dropout_prob=0.0, train_neg_sample_args=sampling
    )
    yield Case("neumf", "ml-1m", create_ours("neumf", epochs=1, batch_size=2048), [neumf], 2)


def create_sasrec_cases() -> Iterator[Case]:
    """Networks of equal size. RecTools' validation score stops rising after 8 epochs."""
    sizes = {"n_factors": 64, "n_blocks": 1, "n_heads": 1, "session_max_len": 50}
    training = {"epochs": 8, "lr": 0.005, "batch_size": 16, "dropout_rate": 0.2}
    rectools = Workload("rectools", "fit_sasrec", sizes | training)
    sasrec = create_ours("sasrec", factors=64, layers=1, heads=1, expansion=1, max_length=50)
    yield Case("sasrec", "ml-100k-next", sasrec, [rectools], 3, quality=1)


CASE_FACTORIES = (
    create_bpr_speed_cases,
    create_bpr_thread_cases,
    create_quality_cases,
    create_composite_cases,
    create_evaluation_cases,
    create_item_model_cases,
    create_torch_cases,
    create_sasrec_cases,
)
CASES = [case for create_cases in CASE_FACTORIES for case in create_cases()]
