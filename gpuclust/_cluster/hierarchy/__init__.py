"""The base class and the dendrogram functions of AGNES and DIANA."""
